def local_ray(home):
    """Returns the variables under which Ray starts a cluster that stays on this machine."""
    # Without this file Ray asks the clouds' metadata servers where it runs, usage stats or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, the node is then 127.0.0.1.
        "RAY_worker_niceness": "0",  # Else a busy machine starves the replicas.
    }
