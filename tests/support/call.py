"""The other end of `Project.call`."""

import os
import pickle
import sys
from pathlib import Path

path = Path(sys.argv[1])
function, arguments = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps(function(*arguments)))
os._exit(0)
