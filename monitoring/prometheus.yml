# prometheus --config.file monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The dashboard takes every target of this job for a server, so keep others out of it.
  - job_name: gpuprobe
    static_configs:
      # One for each `gpuprobe record --metrics-port`. On another host it needs --metrics-host too.
      - targets: ["127.0.0.1:9464"]
