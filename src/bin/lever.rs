fn main() -> std::process::ExitCode {
    lever::lever_main()
}
