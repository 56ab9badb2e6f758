from _moved import run

run("examples/new_method.py")
