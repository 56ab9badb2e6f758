from _moved import run

run("studies/patchscopes_study.py")
