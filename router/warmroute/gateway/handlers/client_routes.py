"""The paths that clients call. One that ends in a slash is followed by an id."""

from warmroute.gateway.handlers import routes
from warmroute.gateway.handlers.route import Guard, Route

CLIENT_ROUTES = {
    "/v1/chat/completions": Route(Guard.CLIENT, {"POST": routes.chat_completions}),
    "/v1/completions": Route(Guard.CLIENT, {"POST": routes.text_completions}),
    "/v1/embeddings": Route(Guard.CLIENT, {"POST": routes.embed}),
    "/v1/messages": Route(Guard.CLIENT, {"POST": routes.create_message}),
    "/v1/messages/count_tokens": Route(Guard.CLIENT, {"POST": routes.count_message_tokens}),
    "/v1/responses": Route(Guard.CLIENT, {"POST": routes.create_response}),
    "/v1/responses/": Route(Guard.CLIENT, {"GET": routes.get_response, "DELETE": routes.delete_response}),
    "/v1/models": Route(Guard.CLIENT, {"GET": routes.list_models}),
    "/v1/models/": Route(Guard.CLIENT, {"GET": routes.get_model}),
    "/tokenize": Route(Guard.CLIENT, {"POST": routes.tokenize_prompt}),
    "/detokenize": Route(Guard.CLIENT, {"POST": routes.detokenize_ids}),
}
