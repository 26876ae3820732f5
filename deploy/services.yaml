# What the two Compose files beside this one have in common.
services:
  triton:
    build:
      context: ..
    environment:
      SHORTCUE_WEIGHTS: ${SHORTCUE_WEIGHTS:-openai/whisper-large-v3}
      SHORTCUE_ENGINE_OPTIONS: ${SHORTCUE_ENGINE_OPTIONS:-}
      SHORTCUE_SHORT_WINDOWS: ${SHORTCUE_SHORT_WINDOWS:-auto}
      HF_TOKEN:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${SHORTCUE_GPU:-0}"]
              capabilities: [gpu]
    shm_size: 4gb # audio reaches the model, and then the engine, through shared memory
    ulimits:
      memlock: -1
      stack: 67108864
    # No port is published: Triton takes no key.
    volumes:
      - cache:/cache
    init: true
    restart: unless-stopped
    stop_grace_period: 40s

  shortcue:
    build:
      context: ..
      dockerfile: deploy/shortcue.Dockerfile
    environment:
      SHORTCUE_API_KEY: ${SHORTCUE_API_KEY:?set it to the key that clients will send, such as the output of openssl rand -hex 32}
    ports:
      - ${SHORTCUE_LISTEN:-127.0.0.1:8080}:8080
    volumes:
      - state:/data # stored jobs, and what was learned
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    init: true
    restart: unless-stopped
    stop_grace_period: 30s # it drains for 25 s
