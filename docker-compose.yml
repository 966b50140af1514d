# A lab on one host. See docs/operating.md.
name: phisweep

x-environment: &environment
  PHISWEEP_DATABASE_URL: postgresql://phisweep:${POSTGRES_PASSWORD:?set it in .env}@postgres/phisweep
  PHISWEEP_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis/0

x-phisweep: &phisweep
  build: .
  init: true
  restart: unless-stopped
  environment: *environment
  volumes:
    - artifacts:/data/artifacts
    - models:/data/models
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *phisweep
  stop_grace_period: 10m  # A stopping worker finishes its checkpoint, which can be gigabytes.
  environment:
    <<: *environment
    HF_TOKEN: ${HF_TOKEN:-}
  healthcheck:
    # A worker touches this file each time it reports to the database.
    test: [CMD-SHELL, "find ~/.phisweep/worker.alive -mmin -1 | grep -q ."]
    start_period: 1m

services:
  api:
    <<: *phisweep
    command: [serve, --host, 0.0.0.0, --workers, "0", --no-print-token]
    volumes:
      - artifacts:/data/artifacts
      - models:/data/models
      - home:/home/phisweep/.phisweep # Keeps the owner's token when the container is replaced.
    ports:
      - ${PHISWEEP_PORT:-8000}:8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/healthz")
      start_period: 30s

  worker:
    <<: *worker
    command: [worker, --device, cpu]

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    command: [worker, --device, "cuda:0"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_ID:-0}"]
              capabilities: [gpu]

  migrate:
    <<: *phisweep
    command: [migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: phisweep
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, phisweep]
      interval: 5s

  # Messages only wake workers, so Redis needs no volume.
  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

volumes:
  artifacts:
  database:
  home:
  models:
