"""HTTP routes, one module for each resource. They parse requests and call `phi_api.services`.

Each entry of `JOB_KINDS` has a module named after its `plural`, whose `router` submits and reads a
job. `jobs.py` adds the routes that all kinds share. Both are mounted at `/v1/PLURAL`.
"""
