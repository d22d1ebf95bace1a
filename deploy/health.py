"""Exits with 0 once the Spark master or worker with this web port is up, and a worker has found its master."""

import json
import socket
import sys
from urllib.request import ProxyHandler, build_opener

host = sys.argv[2] if len(sys.argv) > 2 else socket.gethostname()
state = json.load(build_opener(ProxyHandler({})).open(f"http://{host}:{sys.argv[1]}/json/", timeout=3))
sys.exit(not (state.get("status") == "ALIVE" or state.get("masterurl")))
