groups:
  - name: gpuprobe
    rules:
      # Add `piecewise` to the first pattern if decode should run as one graph.
      # `for` outlasts the rate's window, so that one short burst does not fire it.
      - alert: DecodeFellOffTheGraph
        expr: >
          sum without (path) (rate(gpuprobe_steps_total{kind="decode", path=~"eager|partial"}[5m]))
          / sum without (path) (rate(gpuprobe_steps_total{kind="decode", path!~"unknown|empty"}[5m]))
          > 0.01
        for: 6m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.synthetic }}SYNTHETIC DATA: {{ end }}{{ $value | humanizePercentage }} of
            decode steps on rank {{ $labels.rank }} of {{ $labels.instance }} replay no graph for
            most of their work. gpuprobe report on the run folder says why.

      - alert: ServerStalled
        expr: gpuprobe_phase{phase="stalled"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ if $labels.synthetic }}SYNTHETIC DATA: {{ end }}{{ $labels.instance }} has work, and
            nothing moves. gpuprobe status names the rank.

      - alert: ServerFailed
        expr: gpuprobe_phase{phase="failed"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ if $labels.synthetic }}SYNTHETIC DATA: {{ end }}{{ $labels.instance }} has failed,
            but has not exited. gpuprobe status gives the cause.

      # The metrics end with the server. In a job of another name, a target is known by its past.
      - alert: ScrapeFails
        expr: >
          up{job="gpuprobe"} == 0
          or (up == 0 and on (job, instance) last_over_time(gpuprobe_phase{phase="serving"}[1d]))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.instance }} gives no metrics. The server has ended, it cannot be reached, or
            gpuprobe cannot read its run.

      - alert: LaunchesNotWatched
        expr: gpuprobe_launches_watched == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.synthetic }}SYNTHETIC DATA: {{ end }}gpuprobe does not see the launches of
            rank {{ $labels.rank }} of {{ $labels.instance }}, so DecodeFellOffTheGraph cannot fire.

      - alert: StepsNotSeen
        expr: gpuprobe_steps_unseen == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.synthetic }}SYNTHETIC DATA: {{ end }}{{ $labels.instance }} answers
            requests, but gpuprobe records no steps for them. gpuprobe report says what to try.
