fn main() -> std::process::ExitCode {
    lever::tool_db_main()
}
