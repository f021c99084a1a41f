"""The routes for the OpenAPI document and Swagger UI, which load nothing from another host."""

from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from marglik.api import openapi


def build_reference_routes() -> list[BaseRoute]:
    return [
        Route("/openapi.json", _serve_document),
        Route("/docs", _serve_page),
        Mount("/docs", StaticFiles(packages=[("fastapi_swagger", "resources")])),
    ]


def _serve_document(request: Request) -> Response:
    return Response(openapi.build_document(), media_type="application/json")


def _serve_page(request: Request) -> Response:
    # The URLs are relative, so that the page works under a proxy's path prefix.
    return get_swagger_ui_html(
        title="marglik",
        openapi_url="openapi.json",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None},
    )
