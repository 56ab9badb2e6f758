from _moved import run

run("studies/proxyspex_study.py")
