apiVersion: v2
name: warmroute
description: A KV-cache-aware router and gateway, with its fleet of vLLM workers
version: 0.1.0
appVersion: 0.1.0
