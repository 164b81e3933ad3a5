"""The paths that clients call. One that ends in a slash is followed by an id."""

from warmroute.gateway.handlers import response_routes, routes
from warmroute.gateway.handlers.response_socket import serve_socket
from warmroute.gateway.handlers.route import Guard, Route

CLIENT_ROUTES = {
    "/v1/chat/completions": Route(Guard.CLIENT, {"POST": routes.chat_completions}),
    "/v1/completions": Route(Guard.CLIENT, {"POST": routes.text_completions}),
    "/v1/embeddings": Route(Guard.CLIENT, {"POST": routes.embed}),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Route(Guard.CLIENT, {"POST": routes.rerank})),
    **dict.fromkeys(("/v1/score", "/score"), Route(Guard.CLIENT, {"POST": routes.score})),
    "/v1/messages": Route(Guard.CLIENT, {"POST": routes.create_message}),
    "/v1/messages/count_tokens": Route(Guard.CLIENT, {"POST": routes.count_message_tokens}),
    "/v1/responses": Route(Guard.CLIENT, {"POST": response_routes.create_response}, upgrades=serve_socket),
    "/v1/responses/compact": Route(Guard.CLIENT, {"POST": response_routes.compact}),
    "/v1/responses/input_tokens": Route(Guard.CLIENT, {"POST": response_routes.count_input_tokens}),
    "/v1/responses/": Route(
        Guard.CLIENT,
        {
            "GET": response_routes.get_response,
            "DELETE": response_routes.delete_response,
            "POST": response_routes.cancel_response,
        },
    ),
    "/v1/models": Route(Guard.CLIENT, {"GET": routes.list_models}),
    "/v1/models/": Route(Guard.CLIENT, {"GET": routes.get_model}),
    "/tokenize": Route(Guard.CLIENT, {"POST": routes.tokenize_prompt}),
    "/detokenize": Route(Guard.CLIENT, {"POST": routes.detokenize_ids}),
}
