//! A job that loses a rank and finishes. It adds up the squares below a million, a thousand to a step.
//!
//!     dpucoll run -n 4 --nodes 2 --keep-going -- target/release/survive

use dpucoll::{Collective, ErrorKind, Op, Session};

const STEPS: usize = 1000;
const PER_STEP: u64 = 1000;

fn main() -> dpucoll::Result<()> {
    let mut team = Session::connect()?.world()?;
    let is_doomed = team.size() > 1 && team.rank() == 1;
    let (mut sums, mut first_step_of_team) = (Vec::new(), 0);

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
                first_step_of_team += shrunk.completed as usize;
                sums.truncate(first_step_of_team);
                team = shrunk.team;
                if team.rank() == 0 {
                    println!("{error}\nranks {:?} go on from step {}", shrunk.ranks, sums.len());
                }
            }
            Err(error) => return Err(error),
        }
    }
    if team.rank() == 0 {
        println!("the sum is {}", sums.iter().sum::<u64>());
    }
    Ok(())
}
