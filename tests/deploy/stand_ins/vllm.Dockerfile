# The context is the lib folder of an environment that holds vLLM's CPU build.
FROM python:3.12-slim
COPY . /opt/vllm/lib
RUN python3 -m venv /opt/vllm \
 && printf '#!/opt/vllm/bin/python\nfrom vllm.entrypoints.cli.main import main\nif __name__ == "__main__": main()\n' \
    >/opt/vllm/bin/vllm \
 && chmod +x /opt/vllm/bin/vllm
ENV PATH=/opt/vllm/bin:$PATH
