import os

# Tiny models gain nothing from threads, and the workers under test share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith("PHISWEEP_")]:
    del os.environ[name]
