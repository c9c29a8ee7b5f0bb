import importlib.util

# The stand-in runtime's environment has no server.
collect_ignore_glob = [] if importlib.util.find_spec("uvicorn") else ["test_*.py"]
