"""The explorer page at /. It consists of static files that call the public API, so it loads without a key."""

import json
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-cache",  # otherwise a browser could mix the modules of two versions
}


class _Assets(StaticFiles):
    def file_response(self, *args: Any, **options: Any) -> Response:
        response = super().file_response(*args, **options)
        response.headers.update(_HEADERS)
        return response


def build_explorer_routes() -> list[BaseRoute]:
    return [
        Route("/", _serve_page),
        Route("/explorer/families.js", _serve_families),
        Mount("/explorer", _Assets(directory=_STATIC_DIRECTORY)),
    ]


async def _serve_page(request: Request) -> Response:
    return FileResponse(_STATIC_DIRECTORY / "index.html", headers=_HEADERS)


def _serve_families(request: Request) -> Response:
    """Return a JavaScript module that lists each family's links. The import is slow, so this runs in a thread."""
    from marglik.model.families import FAMILIES

    links = json.dumps({name: family.links for name, family in FAMILIES.items()})
    return Response(f"export const LINKS = {links};\n", headers=_HEADERS, media_type="text/javascript")
