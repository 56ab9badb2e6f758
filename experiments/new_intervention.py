from _moved import run

run("examples/new_intervention.py")
