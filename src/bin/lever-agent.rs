fn main() -> std::process::ExitCode {
    lever::agent_main()
}
