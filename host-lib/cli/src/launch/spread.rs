//! Whether a command is itself a launcher that joins other machines. Its ranks' variables do not exist
//! yet, so only its arguments and its own variables say.

use dpucoll_common::launcher::variable;
use std::ffi::OsString;

/// The options of torchrun, accelerate and DeepSpeed, with the shortest prefix that each is known by.
const NODE_COUNTS: [(&str, &str); 3] =
    [("--nnodes", "--nn"), ("--num_machines", "--num_m"), ("--num_nodes", "--num_n")];

pub fn spans_machines(command: &[OsString]) -> bool {
    // A shell's command line counts too.
    let texts: Vec<_> =
        command.iter().map(|word| word.to_string_lossy().replace('-', "_")).collect();
    let words: Vec<_> = texts
        .iter()
        .flat_map(|text| text.split([' ', '\t', '\n', '=']))
        .filter(|word| !word.is_empty())
        .collect();
    let is_count = |word: &str| {
        let word = word.replacen("__", "--", 1);
        NODE_COUNTS.iter().any(|(whole, least)| whole.starts_with(&word) && word.starts_with(least))
    };
    let counts = words.windows(2).filter(|pair| is_count(pair[0])).map(|pair| pair[1].to_owned());
    counts
        .chain(variable("PET_NNODES"))
        .any(|count| !matches!(count.trim_matches(['"', '\'']), "1" | "1:1"))
}

#[test]
fn every_spelling_of_a_node_count_is_seen() {
    let spans =
        |line: &str| spans_machines(&line.split('|').map(OsString::from).collect::<Vec<_>>());
    for line in [
        "torchrun|--nnodes|2",
        "torchrun|--nnodes=1:4",
        "torchrun|--nnode=2",
        "python|-m|torch.distributed.run|--nn|3",
        "sh|-c|cd work; torchrun --nnodes $N train.py",
        "accelerate|launch|--num-machines|2",
        "deepspeed|--num_nodes=2",
    ] {
        assert!(spans(line), "{line}");
    }
    for line in ["torchrun|--nnodes|1", "torchrun|--nnodes=1:1|--nproc-per-node|2", "train|--n|4"] {
        assert!(!spans(line), "{line}");
    }
}
