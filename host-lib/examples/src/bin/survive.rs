//! A job that loses a rank, starts another in its place, and finishes. It adds up the squares below a million, a
//! thousand to a step.
//!
//!     dpucoll run -n 4 --nodes 2 --keep-going -- target/release/survive

use dpucoll::{Collective, ErrorKind, JoinOptions, Op, Session, Team};
use std::process::{Child, Command};

const STEPS: usize = 1000;
const PER_STEP: u64 = 1000;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Rank 0 starts the newcomer. A real job would ask its scheduler for one.
fn replace_lost_rank(survivors: &Team, started: &mut Vec<Child>) -> Outcome<Team> {
    let grown = survivors.grow(1)?;
    if survivors.rank() == 0 {
        let mut newcomer = Command::new(std::env::current_exe()?);
        newcomer.env("SURVIVE_TEAM", grown.id.to_string());
        started.push(newcomer.env("SURVIVE_RANK", survivors.size().to_string()).spawn()?);
    }
    Ok(grown.team)
}

/// Gives every rank the sums that rank 0 has. These are a new team's first two collectives.
fn catch_up(team: &Team, sums: &mut Vec<u64>) -> Outcome<()> {
    let mut steps = [sums.len() as u64];
    team.run(Collective::broadcast(0), &mut steps)?;
    sums.resize(steps[0] as usize, 0);
    Ok(team.run(Collective::broadcast(0), &mut sums[..])?)
}

fn main() -> Outcome<()> {
    let (session, mut sums, mut started) = (Session::connect()?, Vec::new(), Vec::new());
    let mut team = match (std::env::var("SURVIVE_TEAM"), std::env::var("SURVIVE_RANK")) {
        (Ok(id), Ok(rank)) => {
            let rank = rank.parse()?;
            session.join(&id.parse()?, JoinOptions::new(rank, rank + 1))?
        }
        _ => session.world()?,
    };
    catch_up(&team, &mut sums)?;
    let (is_doomed, mut first_step_of_team) = (team.rank() == 1 && sums.is_empty(), sums.len());

    while sums.len() < STEPS {
        if is_doomed && sums.len() == STEPS / 2 {
            std::process::exit(9);
        }
        let numbers = (0..PER_STEP).map(|index| sums.len() as u64 * PER_STEP + index);
        let mut sum = [numbers
            .skip(team.rank() as usize)
            .step_by(team.size() as usize)
            .map(|n| n * n)
            .sum::<u64>()];
        match team.run(Collective::allreduce(Op::Sum), &mut sum) {
            Ok(()) => sums.push(sum[0]),
            Err(error) if matches!(error.kind(), ErrorKind::RankLost | ErrorKind::NodeLost) => {
                // Some survivors may have finished a step that others did not, so all go back to the same one.
                let shrunk = team.shrink()?;
                sums.truncate(first_step_of_team + shrunk.completed.saturating_sub(2) as usize);
                first_step_of_team = sums.len();
                if shrunk.team.rank() == 0 {
                    println!("{error}\nranks {:?} go on from step {}", shrunk.ranks, sums.len());
                }
                team = replace_lost_rank(&shrunk.team, &mut started)?;
                catch_up(&team, &mut sums)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    if team.rank() == 0 {
        println!("the sum is {}, from {} ranks", sums.iter().sum::<u64>(), team.size());
    }
    started.iter_mut().try_for_each(|newcomer| newcomer.wait().map(drop))?;
    Ok(())
}
