from _moved import run

run("examples/patch_one_head.py")
