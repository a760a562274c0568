from rl_dpsched._cli import main

raise SystemExit(main())
