# A master, two agents and Prometheus on one host. See docs/deploy.md.
name: offerd

x-offerd: &offerd
  build: .
  init: true
  restart: unless-stopped
  environment:
    OFFERD_CONNECTION: /var/lib/offerd/master/connection.toml

x-agent: &agent
  <<: *offerd
  depends_on:
    master:
      condition: service_healthy

services:
  master:
    <<: *offerd
    command: >-
      master --data-dir /var/lib/offerd/master
      --listen 0.0.0.0:7050 --http 0.0.0.0:7080 --advertise master --insecure
    ports:
      - 127.0.0.1:7050:7050
      - 127.0.0.1:7080:7080
    volumes:
      - master:/var/lib/offerd/master
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as web; web.urlopen('http://127.0.0.1:7080/healthz')
      interval: 2s
      timeout: 5s
      retries: 15

  agent-1:
    <<: *agent
    command: agent --work-dir /var/lib/offerd/agent --name agent-1 --resources 'cpus:1;mem:1024'
    volumes:
      - master:/var/lib/offerd/master:ro
      - agent-1:/var/lib/offerd/agent

  agent-2:
    <<: *agent
    command: agent --work-dir /var/lib/offerd/agent --name agent-2 --resources 'cpus:1;mem:1024'
    volumes:
      - master:/var/lib/offerd/master:ro
      - agent-2:/var/lib/offerd/agent

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: >-
      --config.file=/etc/prometheus/prometheus.yml
      --storage.tsdb.path=/prometheus --web.listen-address=0.0.0.0:9090
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

volumes:
  master:
  agent-1:
  agent-2:
  prometheus:
