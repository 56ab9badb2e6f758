from _moved import run

run("studies/circuits_study.py")
