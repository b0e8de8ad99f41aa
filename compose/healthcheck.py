"""Exits 0 if the daemon of the node in the given folder answers /healthz. It imports nothing heavy."""

import json
import ssl
import sys
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

address = json.loads(Path(sys.argv[1], "live.json").read_bytes())["address"]
# The request holds no token and the answer no content, so any certificate will do.
anyone = ssl.create_default_context()
anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
build_opener(ProxyHandler({}), HTTPSHandler(context=anyone)).open(f"{address}/healthz", timeout=10).close()
