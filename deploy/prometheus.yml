# What Prometheus needs, to scrape the unit and the manifest beside this file. See docs/monitoring.md.
# Keep the job that you use, and give each namespace a job of its own.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: nightly-hosts
    scrape_interval: 15s
    static_configs:
      - targets: ["host-1:9464", "host-2:9464", "host-3:9464"]

  # From inside the cluster. Replace `default` if the manifest is in another Kubernetes namespace.
  - job_name: nightly-pods
    scrape_interval: 15s
    dns_sd_configs:
      - {names: [nightly-metrics.default.svc.cluster.local], type: A, port: 9464}
