# Example Prometheus rules for `optap daemon --metrics HOST:PORT`. List this file under rule_files.
groups:
  - name: optap-jobs
    rules:
      - alert: OptapJobHung
        expr: optap_session_hung == 1
        for: 5m  # longer than the job's checkpoints and compilations
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.session }} hangs"
          description: >-
            {{ range printf "optap_hang_culprit_since_seconds{session=%q}" $labels.session | query -}}
            Rank {{ .Labels.rank }} on {{ .Labels.host }}: {{ .Labels.state }} {{ .Labels.place }},
            since {{ .Value | humanizeTimestamp }}. {{ end -}}
            See: optap top --session {{ $labels.session }}
      - alert: OptapRankDied
        expr: optap_session_state{state="failing"}
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "A rank of {{ $labels.session }} has died, and the others run on"
      - alert: OptapJobSilent
        expr: optap_session_state{state="silent"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A host of {{ $labels.session }} has stopped reporting"
      - alert: OptapDroppingRecords
        expr: increase(optap_dropped_records_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.session }} drops records, so its figures are too low"

  - name: optap-daemon
    rules:
      - alert: OptapBrokerUnreachable
        expr: optap_daemon_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} has no connection to its broker"
      - alert: OptapCannotStore
        expr: increase(optap_daemon_commit_errors_total[2m]) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "The daemon on {{ $labels.instance }} cannot write to its store"
      - alert: OptapSinkBehind
        expr: increase(optap_sink_missed_records_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.sink }} sink misses records, so its op and kernel counters are too low"
