"""Studies that compare PHi with ground truth: task type, complexity, difficulty, correctness."""
