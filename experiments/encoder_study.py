from _moved import run

run("studies/encoder_study.py")
