use clap::Parser;

fn main() -> std::process::ExitCode {
    dpucoll_agent::sim::main(dpucoll_agent::sim::Arguments::parse())
}
