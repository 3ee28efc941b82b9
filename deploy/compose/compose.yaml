# Hornbeam with Prometheus and Grafana on one machine. See docs/containers.md.
name: hornbeam

services:
  hornbeam:
    build:
      context: ../..
      target: cpu
    image: hornbeam:cpu
    environment:
      HORNBEAM_API_KEY: ${HORNBEAM_API_KEY:?choose the key that clients will send}
      HORNBEAM_ADMIN_KEY: # passed on if set
      HORNBEAM_MODEL: ${HORNBEAM_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HORNBEAM_REQUEST_TIMEOUT: ${HORNBEAM_REQUEST_TIMEOUT:-120}
      HF_TOKEN: # passed on if set
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - data:/data
    read_only: true
    tmpfs: /tmp
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 35s # longer than --drain-timeout
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [api-key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose the password of Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hornbeam.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/hornbeam.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/hornbeam.yaml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/hornbeam.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  api-key:
    environment: HORNBEAM_API_KEY

volumes:
  data:
  prometheus:
  grafana:
