use clap::Parser;

fn main() -> std::process::ExitCode {
    dpucoll_agent::main(dpucoll_agent::Arguments::parse())
}
