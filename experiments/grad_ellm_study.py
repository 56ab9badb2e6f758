from _moved import run

run("studies/grad_ellm_study.py")
