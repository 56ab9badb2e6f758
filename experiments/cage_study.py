from _moved import run

run("studies/cage_study.py")
