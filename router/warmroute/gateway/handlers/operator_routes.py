"""The paths that operators call. One that ends in a slash is followed by an id."""

from functools import partial

from warmroute.gateway.handlers import admin
from warmroute.gateway.handlers.route import Guard, Route

OPERATOR_ROUTES = {
    "": Route(Guard.OPEN, {"GET": admin.home}),
    "/health": Route(Guard.OPEN, {"GET": admin.health}),
    "/ready": Route(Guard.OPEN, {"GET": admin.ready}),
    "/metrics": Route(Guard.OPEN, {"GET": admin.metrics}),
    "/status": Route(Guard.OPEN, {"GET": admin.status_page}),
    "/status/": Route(Guard.OPEN, {"GET": admin.status_page}),
    "/admin/status": Route(Guard.ADMIN, {"GET": admin.status}),
    "/admin/requests/": Route(Guard.ADMIN, {"GET": admin.explain_request}),
    "/admin/reload": Route(Guard.ADMIN, {"POST": admin.reload}),
    "/admin/workers": Route(
        Guard.ADMIN,
        {
            "GET": admin.list_workers,
            "POST": partial(admin.change_worker, "add"),
            "DELETE": partial(admin.change_worker, "remove"),
        },
    ),
    "/admin/workers/drain": Route(Guard.ADMIN, {"POST": partial(admin.change_worker, "drain")}),
    "/admin/workers/undrain": Route(Guard.ADMIN, {"POST": partial(admin.change_worker, "undrain")}),
}
