# serve run deploy/ray/serve.yaml. See docs/containers.md.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: hornbeam
    import_path: hornbeam.app.ray_serve:build
    # The flags of `hornbeam serve`. Keys belong in the environment: Ray's dashboard shows these.
    # Without HORNBEAM_API_KEY a replica does not start, unless you add `allow_anonymous: true`.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      request_timeout: 120
    deployments:
      - name: Replica
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1 # also the engine's number of threads
          num_gpus: 0 # 1 gives each replica a GPU
