from _moved import run

run("studies/ground_truth_study.py")
