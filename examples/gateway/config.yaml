model_list:
  - model_name: "claude-*"
    litellm_params: { model: "anthropic/claude-*", api_key: os.environ/ANTHROPIC_API_KEY }
  - model_name: "gpt-*"
    litellm_params: { model: "openai/gpt-*", api_key: os.environ/OPENAI_API_KEY }

litellm_settings:
  callbacks: [callback.trim]
  telemetry: false

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
