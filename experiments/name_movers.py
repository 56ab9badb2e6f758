from _moved import run

run("examples/name_movers.py")
