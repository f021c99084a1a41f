services:
  marglik:
    build: .
    image: marglik
    pull_policy: build
    ports:
      - "127.0.0.1:8000:8000"
    environment:
      # A port published on loopback is no barrier: before Docker Engine 28, the local network can reach it.
      MARGLIK_API_KEYS: ${MARGLIK_API_KEYS:?run echo MARGLIK_API_KEYS=`openssl rand -hex 32` >> .env}
      MARGLIK_DASK_SCHEDULER: ${MARGLIK_DASK_SCHEDULER:-}
    networks: [default, cluster]
    volumes:
      - state:/var/lib/marglik
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 610s # past the deadline of the last request taken
    restart: unless-stopped

  # With keys in .env: MARGLIK_DASK_SCHEDULER=tcp://scheduler:8786 docker compose --profile cluster up --build
  scheduler: &node
    profiles: [cluster]
    build: .
    pull_policy: build
    command: [marglik, scheduler, --host, 0.0.0.0]
    networks: [cluster]
    healthcheck:
      disable: true # the image's check is the service's
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  worker:
    <<: *node
    command: [marglik, worker]
    environment:
      MARGLIK_DASK_SCHEDULER: tcp://scheduler:8786
    volumes:
      - state:/var/lib/marglik
    depends_on: [marglik, scheduler]
    deploy:
      replicas: 2

networks:
  # Whoever reaches the scheduler can run code on the workers, so it has no published port and no way out.
  cluster:
    internal: true

volumes:
  state:
