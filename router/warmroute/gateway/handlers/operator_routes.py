"""The paths that operators call. One that ends in a slash is followed by an id."""

from functools import partial

from warmroute.gateway.handlers import accounts, adapters, admin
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
    "/admin/tenants": Route(Guard.ADMIN, {"GET": accounts.list_tenants}),
    "/admin/tenants/": Route(
        Guard.ADMIN,
        {"GET": accounts.get_tenant, "PUT": accounts.put_tenant, "DELETE": accounts.delete_tenant},
    ),
    "/admin/keys": Route(Guard.ADMIN, {"GET": accounts.list_keys, "POST": accounts.create_key}),
    "/admin/keys/": Route(Guard.ADMIN, {"PATCH": accounts.expire_key, "DELETE": accounts.revoke_key}),
    "/admin/usage": Route(Guard.ADMIN, {"GET": accounts.usage}),
    "/admin/audit": Route(Guard.ADMIN, {"GET": accounts.audit}),
    "/v1/usage": Route(Guard.CLIENT, {"GET": accounts.own_usage}),
    "/admin/adapters": Route(
        Guard.ADMIN,
        {"GET": adapters.list_adapters, "POST": adapters.register_adapter, "DELETE": adapters.delete_adapter},
    ),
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
