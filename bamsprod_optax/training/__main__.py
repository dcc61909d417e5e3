from _bamsprod_command import main

if __name__ == "__main__":
    main()
