"""`python -m multikv_conformance.backends.vllm`: runs the survey."""

from multikv_conformance.runner.survey import main

if __name__ == "__main__":
    main()
