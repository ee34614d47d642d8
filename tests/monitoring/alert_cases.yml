# For `promtool test rules`. A series has one value a minute.
rule_files: [../../monitoring/alerts.yml]
tests:
  - name: one rank runs 2% of its decode steps eager, and a synthetic one all of them partial
    interval: 1m
    input_series:
      - {series: 'gpuprobe_steps_total{instance="a", rank="0", kind="decode", path="full"}', values: 0+1000x20}
      - {series: 'gpuprobe_steps_total{instance="a", rank="0", kind="decode", path="eager"}', values: 0x20}
      - {series: 'gpuprobe_steps_total{instance="a", rank="1", kind="decode", path="full"}', values: 0+980x20}
      - {series: 'gpuprobe_steps_total{instance="a", rank="1", kind="decode", path="eager"}', values: 0+20x20}
      - {series: 'gpuprobe_steps_total{instance="a", rank="1", kind="decode", path="unknown"}', values: 0+9000x20}
      - {series: 'gpuprobe_steps_total{instance="b", rank="0", kind="decode", path="partial", synthetic="true"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 6m, alertname: DecodeFellOffTheGraph, exp_alerts: []}
      - eval_time: 7m
        alertname: DecodeFellOffTheGraph
        exp_alerts:
          - exp_labels: {instance: a, rank: 1, kind: decode, severity: warning}
            exp_annotations:
              summary: >-
                2% of decode steps on rank 1 of a replay no graph for most of their work.
                gpuprobe report on the run folder says why.
          - exp_labels: {instance: b, rank: 0, kind: decode, severity: warning, synthetic: "true"}
            exp_annotations:
              summary: >-
                SYNTHETIC DATA: 100% of decode steps on rank 0 of b replay no graph for most of their
                work. gpuprobe report on the run folder says why.

  - name: 0.9% eager with eager prefills, one burst, and an idle server
    interval: 1m
    input_series:
      - {series: 'gpuprobe_steps_total{instance="a", kind="decode", path="piecewise"}', values: 0+991x20}
      - {series: 'gpuprobe_steps_total{instance="a", kind="decode", path="eager"}', values: 0+9x20}
      - {series: 'gpuprobe_steps_total{instance="a", kind="prefill", path="eager"}', values: 0+500x20}
      - {series: 'gpuprobe_steps_total{instance="burst", kind="decode", path="full"}', values: 0+1000x20}
      - {series: 'gpuprobe_steps_total{instance="burst", kind="decode", path="eager"}', values: 0x4 900x15}
      - {series: 'gpuprobe_steps_total{instance="idle", kind="decode", path="eager"}', values: 900x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: DecodeFellOffTheGraph, exp_alerts: []}
      - {eval_time: 11m, alertname: DecodeFellOffTheGraph, exp_alerts: []}

  - name: a stall and a failure that last, and ones that pass
    interval: 1m
    input_series:
      - {series: 'gpuprobe_phase{instance="a", phase="stalled"}', values: 0 1 1}
      - {series: 'gpuprobe_phase{instance="a", phase="failed"}', values: 0 0 0}
      - {series: 'gpuprobe_phase{instance="b", phase="stalled"}', values: 0 0 0}
      - {series: 'gpuprobe_phase{instance="b", phase="failed"}', values: 0 1 1}
      - {series: 'gpuprobe_phase{instance="brief", phase="stalled"}', values: 0 1 0}
      - {series: 'gpuprobe_phase{instance="brief", phase="failed"}', values: 1 0 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: ServerStalled, exp_alerts: []}
      - {eval_time: 1m, alertname: ServerFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: ServerStalled
        exp_alerts:
          - exp_labels: {instance: a, phase: stalled, severity: critical}
            exp_annotations:
              summary: a has work, and nothing moves. gpuprobe status names the rank.
      - eval_time: 2m
        alertname: ServerFailed
        exp_alerts:
          - exp_labels: {instance: b, phase: failed, severity: critical}
            exp_annotations:
              summary: b has failed, but has not exited. gpuprobe status gives the cause.

  - name: a server that was never up, one in another job, a quick restart, and another exporter
    interval: 1m
    input_series:
      - {series: 'up{job="gpuprobe", instance="a"}', values: 0x20}
      - {series: 'up{job="pods", instance="b"}', values: 1 0x19}
      - {series: 'gpuprobe_phase{job="pods", instance="b", phase="serving"}', values: 0 stale}
      - {series: 'up{job="gpuprobe", instance="restarts"}', values: 1x17 0 0 1}
      - {series: 'up{job="pods", instance="other"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: ScrapeFails, exp_alerts: []}
      - eval_time: 19m
        alertname: ScrapeFails
        exp_alerts:
          - exp_labels: {job: gpuprobe, instance: a, severity: critical}
            exp_annotations:
              summary: a gives no metrics. The server has ended, it cannot be reached, or gpuprobe cannot read its run.
          - exp_labels: {job: pods, instance: b, severity: critical}
            exp_annotations:
              summary: b gives no metrics. The server has ended, it cannot be reached, or gpuprobe cannot read its run.

  - name: one rank is lost from sight, and another is not seen while it starts
    interval: 1m
    input_series:
      - {series: 'gpuprobe_launches_watched{instance="a", rank="0"}', values: 0x9 1}
      - {series: 'gpuprobe_launches_watched{instance="a", rank="1"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: LaunchesNotWatched, exp_alerts: []}
      - eval_time: 10m
        alertname: LaunchesNotWatched
        exp_alerts:
          - exp_labels: {instance: a, rank: 1, severity: warning}
            exp_annotations:
              summary: gpuprobe does not see the launches of rank 1 of a, so DecodeFellOffTheGraph cannot fire.

  - name: one server's steps are not seen, and another's are late for a moment
    interval: 1m
    input_series:
      - {series: 'gpuprobe_steps_unseen{instance="a"}', values: 1x10}
      - {series: 'gpuprobe_steps_unseen{instance="b"}', values: 0x8 1 1}
    alert_rule_test:
      - {eval_time: 9m, alertname: StepsNotSeen, exp_alerts: []}
      - eval_time: 10m
        alertname: StepsNotSeen
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a answers requests, but gpuprobe records no steps for them. gpuprobe report says what to try.
