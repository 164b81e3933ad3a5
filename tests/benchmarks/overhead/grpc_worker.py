"""Stand-in workers for the peers' gRPC modes. Arguments: MODEL_FOLDER NAME STEP_SECONDS PORT...

It runs in smg's environment, which has the gRPC libraries. Like an engine, it gives all its streams their
next token at the same moment.
"""

import asyncio
import sys
import time

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health, health_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as smg
from smg_grpc_proto.generated import vllm_engine_pb2_grpc

WORD, WORD_ID = " word", 3409  # a whole, printable token in both vocabularies
LENGTH = 1  # a finish reason of vLLM's

# The fields of vLLM's own service that vllm-router needs: (name, number, type), with * for a list.
VLLM_MESSAGES = {
    "TokenIds": [("ids", 1, "uint32*")],
    "Stopping": [("max_new_tokens", 1, "uint32")],
    "Request": [("token_ids", 4, "TokenIds"), ("stopping", 8, "Stopping")],
    "Prompt": [("num_prompt_tokens", 1, "uint32")],
    "Finish": [("num_output_tokens", 1, "uint32"), ("finish_reason", 2, "uint32")],
    "Output": [
        ("text", 2, "string"),
        ("num_tokens", 3, "uint32"),
        ("token_ids", 4, "uint32*"),
        ("finish_info", 8, "Finish"),
    ],
    "Response": [("prompt_info", 1, "Prompt"), ("outputs", 2, "Output")],
}


def vllm_messages():
    file = descriptor_pb2.FileDescriptorProto(name="stand_in.proto", syntax="proto3")
    for name, fields in VLLM_MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, kind in fields:
            is_message = kind in VLLM_MESSAGES
            message.field.add(
                name=field,
                number=number,
                label="LABEL_REPEATED" if kind.endswith("*") else "LABEL_OPTIONAL",
                type="TYPE_MESSAGE" if is_message else f"TYPE_{kind.rstrip('*').upper()}",
                type_name=f".{kind}" if is_message else None,
            )
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return [message_factory.GetMessageClass(types[name]) for name in ("Request", "Response")]


VllmRequest, VllmResponse = vllm_messages()


class Worker(vllm_engine_pb2_grpc.VllmEngineServicer):
    def __init__(self, folder, name, step_s):
        self._folder, self._name, self._step_s = folder, name, step_s

    async def _steps(self, count):
        for number in range(1, count + 1):
            if self._step_s:
                await asyncio.sleep(self._step_s - time.monotonic() % self._step_s)
            yield number

    async def generate_for_vllm_router(self, request, context):
        count = request.stopping.max_new_tokens
        async for number in self._steps(count):
            response = VllmResponse(outputs={"text": WORD, "num_tokens": 1, "token_ids": [WORD_ID]})
            if number == 1:
                response.prompt_info.num_prompt_tokens = len(request.token_ids.ids)
            if number == count:
                response.outputs.finish_info.num_output_tokens = count
                response.outputs.finish_info.finish_reason = LENGTH
            yield response

    async def Generate(self, request, context):
        count, prompt_tokens = request.sampling_params.max_tokens, len(request.tokenized.input_ids)
        async for number in self._steps(count):
            if request.stream:
                chunk = {"token_ids": [WORD_ID], "prompt_tokens": prompt_tokens, "completion_tokens": number}
                yield smg.GenerateResponse(chunk=chunk)
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
        yield smg.GenerateResponse(
            complete={"output_ids": [WORD_ID] * count, "finish_reason": "length", **usage}
        )

    async def HealthCheck(self, request, context):
        return smg.HealthCheckResponse(healthy=True)

    async def GetModelInfo(self, request, context):
        return smg.GetModelInfoResponse(
            model_path=self._folder,
            tokenizer_path=self._folder,
            served_model_name=self._name,
            is_generation=True,
            max_context_length=1 << 20,
            max_req_input_len=1 << 20,
        )

    async def GetServerInfo(self, request, context):
        return smg.GetServerInfoResponse(server_type="vllm-grpc", data_parallel_size=1, block_size=16)

    async def GetLoads(self, request, context):
        return smg.GetLoadsResponse(dp_rank_count=1, loads=[{"max_total_num_tokens": 1 << 20}])

    async def Abort(self, request, context):
        return smg.AbortResponse()


async def serve(folder, name, step_s, *ports):
    worker = Worker(folder, name, float(step_s))
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", 64 << 20)])
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(worker, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    handler = grpc.unary_stream_rpc_method_handler(
        worker.generate_for_vllm_router, VllmRequest.FromString, VllmResponse.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("vllm.Inference", {"GenerateStream": handler})]
    )
    for port in ports:
        server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("listening", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
