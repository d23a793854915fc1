"""Serve a folder on loopback, with ranges: python -m benchmarks.rehearsal.server FOLDER PORT"""

import sys

from aiohttp import web

if __name__ == "__main__":
    server = web.Application()
    server.router.add_static("/", sys.argv[1])
    web.run_app(server, host="127.0.0.1", port=int(sys.argv[2]), print=None, access_log=None)
