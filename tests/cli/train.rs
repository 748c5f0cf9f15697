use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use detfill::checkpoint::{self, Model};
use detfill::config::{Config, Settings};
use detfill::data::{Root, Split};

use crate::common::{Scratch, repo};

/// The toy model at 8 px, saving after every third epoch.
const TOY: &str = "train --config tiny --threads 1 --set data.dataset_config.image_size=8 \
    --set training={save_interval:~3,sample_interval:~0} --set model.EMA.start_ema_step=0";

/// The toy's command, with `more` arguments. A `~` stands for a space inside an argument.
fn toy(scratch: &Scratch, more: &str) -> Command {
    let mut command = scratch.command("");
    command.args(TOY.split_whitespace().chain(more.split_whitespace()).map(|word| word.replace('~', " ")));
    command
}

/// Runs a command that must succeed, and returns its notes.
fn notes(mut command: Command) -> String {
    let output = command.output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    notes
}

fn refused(mut command: Command, naming: &str) {
    let output = command.output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1)
            && notes.lines().any(|line| line.starts_with("error: ") && line.contains(naming)),
        "{notes}"
    );
}

fn model(scratch: &Scratch, out: &str) -> Vec<u8> {
    fs::read(scratch.path(out).join("model.safetensors")).unwrap()
}

fn checkpoints(scratch: &Scratch, out: &str) -> Vec<std::path::PathBuf> {
    let all = fs::read_dir(scratch.path(out).join("state")).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = all.filter(|path| path.extension().is_some_and(|end| end == "safetensors")).collect();
    paths.sort();
    paths
}

/// A log's rows without their last column, the speed.
fn log(scratch: &Scratch, out: &str) -> Vec<String> {
    let text = fs::read_to_string(scratch.path(out).join("log.csv")).unwrap();
    text.lines().skip(1).map(|row| row.rsplit_once(',').unwrap().0.into()).collect()
}

/// Starts an endless run, and returns once it has saved.
fn started(scratch: &Scratch, mut command: Command, out: &str) -> Child {
    let child = command
        .args(["--max-steps", "1000000", "--out", out])
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(120);
    while checkpoints(scratch, out).is_empty() {
        assert!(Instant::now() < deadline, "nothing was saved");
        std::thread::sleep(Duration::from_millis(5));
    }
    child
}

/// A budget a little past the newest checkpoint.
fn further(scratch: &Scratch, out: &str) -> u64 {
    checkpoints(scratch, out).last().unwrap().file_stem().unwrap().to_str().unwrap().parse::<u64>().unwrap() + 5
}

/// Makes the newest checkpoint that of an earlier release. `change` returns the value that it took out.
fn change_recipe(scratch: &Scratch, out: &str, change: impl FnOnce(&mut Settings) -> Option<serde_json::Value>) {
    let path = checkpoints(scratch, out).pop().unwrap();
    let mut state = checkpoint::read(&path, &[""]).unwrap();
    let mut recipe: Settings = serde_json::from_str(&state.metadata["recipe"]).unwrap();
    change(&mut recipe).unwrap();
    state.metadata.insert("recipe".into(), serde_json::to_string(&recipe).unwrap());
    checkpoint::write(&path, &state.tensors, &state.metadata, Default::default()).unwrap();
}

#[test]
fn a_run_learns_validates_previews_and_leaves_a_model_that_describes_itself() {
    let scratch = Scratch::new();
    let items = Root::examples().unwrap().items(Split::Train).unwrap();
    for (list, items) in [("valid.txt", &items[..1]), ("train.txt", &items[1..])] {
        fs::write(scratch.path(list), items.iter().map(|item| format!("{}\n", item.id())).collect::<String>()).unwrap();
    }
    let often = "--set training={validation_interval:~2,sample_interval:~8}";
    let steps = 16 * (items.len() - 1);
    notes(toy(
        &scratch,
        &format!("{often} --data {} --lists . --max-steps {steps}", repo("assets/examples").display()),
    ));
    let out = scratch.path("runs/train-tiny");
    let validation = fs::read_to_string(out.join("validation.csv")).unwrap();
    let losses: Vec<f64> =
        validation.lines().skip(1).map(|row| row.split(',').nth(2).unwrap().parse().unwrap()).collect();
    assert!(losses.len() == 8 && losses[7] < 0.9 * losses[0], "{losses:?}");
    assert_eq!(fs::read_dir(out.join("previews")).unwrap().count(), 2);
    assert_eq!((log(&scratch, "runs/train-tiny").len(), checkpoints(&scratch, "runs/train-tiny").len()), (steps, 2));
    assert_eq!(Model::read(&out.join("model.safetensors")).unwrap().description.size, Some(8));
    assert_eq!(Config::load(&out.join("resolved-config.yaml"), &[]).unwrap().training.validation_interval, 2.0);
}

#[test]
fn stops_and_a_damaged_checkpoint_change_no_byte() {
    let scratch = Scratch::new();
    let pairs = "--set training.accumulate_grad_batches=2 --set model.BB.lr_scheduler={patience:~1,cooldown:~1}";
    notes(toy(&scratch, &format!("{pairs} --max-steps 16 --out whole")));
    for steps in [3, 10] {
        notes(toy(&scratch, &format!("{pairs} --max-steps {steps} --out parts")));
    }
    let newest = checkpoints(&scratch, "parts").pop().unwrap();
    let mut bytes = fs::read(&newest).unwrap();
    bytes[100_000] ^= 1;
    fs::write(&newest, bytes).unwrap();
    assert!(notes(toy(&scratch, &format!("{pairs} --max-steps 16 --out parts"))).contains("going back"));
    assert!(model(&scratch, "whole") == model(&scratch, "parts"));
    assert_eq!(log(&scratch, "whole"), log(&scratch, "parts"));
}

#[test]
fn other_settings_and_divergence_overwrite_nothing() {
    let scratch = Scratch::new();
    notes(toy(&scratch, "--max-steps 2 --out a"));
    let before = model(&scratch, "a");
    refused(toy(&scratch, "--out a --seed 1"), "--seed was 1234 and is now 1");
    refused(toy(&scratch, "--out a --set model.BB.params.UNetParams.model_channels=64"), "model_channels was 32");
    let path = &checkpoints(&scratch, "a")[0];
    let mut state = checkpoint::read(path, &[""]).unwrap();
    state.metadata.insert("detfill.version".into(), "99".into());
    checkpoint::write(path, &state.tensors, &state.metadata, Default::default()).unwrap();
    refused(toy(&scratch, "--out a"), "version 99");
    fs::remove_file(path).unwrap();
    refused(toy(&scratch, "--out a --init a/model.safetensors"), "no checkpoint");
    assert!(model(&scratch, "a") == before);

    // The first update leaves huge weights, on which the second overflows.
    let wild = "--out b --set model.BB.optimizer.lr=1e15";
    notes(toy(&scratch, &format!("{wild} --max-steps 1")));
    let before = model(&scratch, "b");
    refused(toy(&scratch, wild), "after step 1, so the run has stopped");
    assert!(checkpoints(&scratch, "b").len() == 1 && model(&scratch, "b") == before);
}

#[test]
fn a_checkpoint_without_a_key_resumes_under_that_keys_default_only() {
    let (scratch, key) = (Scratch::new(), "model.BB.optimizer.optimizer");
    notes(toy(&scratch, "--max-steps 4 --out whole"));
    notes(toy(&scratch, "--max-steps 2 --out old"));
    change_recipe(&scratch, "old", |recipe| recipe.remove(key));
    refused(toy(&scratch, &format!("--max-steps 4 --out old --set {key}=Muon")), r#"was "Adam""#);
    notes(toy(&scratch, "--max-steps 4 --out old"));
    assert!(model(&scratch, "whole") == model(&scratch, "old"));
}

#[test]
fn a_run_that_began_from_the_former_built_in_model_resumes() {
    let (scratch, hash) = (Scratch::new(), "6bee383be9e4d20a8e264a74f6fe6e58a4ec3e19856d14b744f858afa81a68d3");
    notes(toy(&scratch, "--max-steps 1 --out former --set model.BB.params.UNetParams.channel_mult=[1,1,2,4]"));
    let tune = |more: &str| toy(&scratch, &format!("--set data.dataset_config.image_size=16 {more}"));
    for (steps, out) in [(3, "whole"), (1, "old")] {
        notes(tune(&format!("--init former/model.safetensors --max-steps {steps} --out {out}")));
    }
    let resume = |steps| tune(&format!("--init mini --max-steps {steps} --out old"));
    refused(resume(2), "channel_mult was");
    change_recipe(&scratch, "old", |recipe| recipe.insert("--init (its SHA-256)".into(), hash.into()));
    for steps in [2, 3] {
        notes(resume(steps));
    }
    assert!(model(&scratch, "whole") == model(&scratch, "old"));
}

#[test]
fn missing_lpips_weights_are_an_error() {
    let scratch = Scratch::new();
    refused(
        toy(&scratch, "--set model.BB.params.lpips_weight=0.1 --set data.dataset_config.image_size=32"),
        "LPIPS-alex",
    );
    assert!(!scratch.path("runs").exists());
}

#[test]
fn fine_tuning_starts_from_the_models_weights() {
    let scratch = Scratch::new();
    notes(toy(
        &scratch,
        "--init mini --max-steps 1 --out a --set data.dataset_config.image_size=32 --set model.EMA.use_ema=false",
    ));
    let (before, after) =
        (Model::built_in().unwrap().weights, Model::read(&scratch.path("a/model.safetensors")).unwrap().weights);
    for (name, tensor) in before {
        // Adam's first update moves no weight by more than the learning rate.
        let moved = (&after[&name] - tensor).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
        assert!(moved <= 1.01e-3 && (moved > 0.0 || name.ends_with("bias")), "{name} moved by {moved}");
    }
}

#[test]
fn the_built_in_recipe_repeats_to_the_bit_across_threads_and_a_stop() {
    let scratch = Scratch::new();
    let tune = "train --config tune --set data.dataset_config.image_size=32 \
        --set training.accumulate_grad_batches=2 --set model.EMA.start_ema_step=0";
    scratch.ok(&format!("{tune} --out whole --max-steps 8 --threads 3"));
    for steps in [2, 8] {
        scratch.ok(&format!("{tune} --out parts --max-steps {steps} --threads 1"));
    }
    scratch.ok(&format!("{tune} --out adam --max-steps 8 --set model.BB.optimizer.optimizer=Adam"));
    assert!(
        model(&scratch, "whole") == model(&scratch, "parts") && model(&scratch, "whole") != model(&scratch, "adam")
    );
    scratch.refused(&format!("{tune} --set data.train.batch_size=2"), "`batch_size` must be 1");
    scratch.refused(&format!("{tune} --set data.dataset_config.size_step=36"), "`size_step`");
}

#[test]
fn a_dry_run_prints_a_config_and_writes_nothing() {
    let scratch = Scratch::new();
    let printed = scratch.ok("train --config scribble_illust --devices 0,1,2 --dry-run");
    assert!(
        printed.contains("133395941 parameters")
            && printed.contains("updates of 6 pictures")
            && printed.contains(" GB")
    );
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 0);
    fs::write(scratch.path("again.yaml"), &printed).unwrap();
    assert_eq!(scratch.ok("train --config again.yaml --devices 0,1,2 --dry-run"), printed);
    scratch.refused("train --config tiny --set data.dataset_config.image_size=33", "image_size");
}

#[cfg(unix)]
mod processes {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn signal(name: &str, process: u32) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill -{name} {process}")).status().unwrap().success());
    }

    #[test]
    fn a_signal_saves_and_stops_and_a_second_run_keeps_out() {
        let scratch = Scratch::new();
        for (out, devices) in [("one", ""), ("two", "--devices cpu,cpu")] {
            let child = started(&scratch, toy(&scratch, devices), out);
            refused(toy(&scratch, &format!("--out {out}")), "another `detfill train`");
            signal("TERM", child.id());
            let output = child.wait_with_output().unwrap();
            let saved = format!("stopped and saved after step {}", further(&scratch, out) - 5);
            assert!(
                output.status.signal() == Some(15) && String::from_utf8_lossy(&output.stderr).contains(&saved),
                "{output:?}"
            );
            assert_eq!(log(&scratch, out).len() as u64, further(&scratch, out) - 5);
        }
    }

    /// `two` makes the command of two ranks from further arguments.
    fn two_ranks_match_one(scratch: &Scratch, two: impl Fn(&str) -> Command, over: &str) {
        assert!(notes(two("--max-steps 6 --out two")).contains(over));
        notes(toy(scratch, "--max-steps 12 --out one --set training.accumulate_grad_batches=2"));
        let [one, two] =
            ["one", "two"].map(|out| Model::read(&scratch.path(out).join("model.safetensors")).unwrap().weights);
        for (name, tensor) in one {
            let gap = (&two[&name] - tensor).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
            assert!(gap < 1e-5, "{name} differs by {gap}, where one update moves it by 1e-3");
        }
    }

    /// Kills one rank of a running job, which must then end with an error, and resume as if nothing had happened.
    #[cfg(target_os = "linux")]
    fn a_killed_rank_changes_no_byte(scratch: &Scratch, two: impl Fn(&str) -> Command) {
        let child = started(scratch, two(""), "cut");
        let youngest = |process: &u32| {
            let children = fs::read_to_string(format!("/proc/{process}/task/{process}/children")).unwrap();
            children.split_whitespace().last()?.parse().ok()
        };
        signal("KILL", std::iter::successors(Some(child.id()), youngest).last().unwrap());
        assert!(!child.wait_with_output().unwrap().status.success());
        let steps = further(scratch, "cut");
        for out in ["cut", "whole"] {
            notes(two(&format!("--max-steps {steps} --out {out}")));
        }
        let newest = |out| fs::read(checkpoints(scratch, out).last().unwrap()).unwrap();
        assert!(model(scratch, "cut") == model(scratch, "whole") && newest("cut") == newest("whole"));
    }

    #[test]
    fn two_devices_train_as_one_and_survive_a_kill() {
        let scratch = Scratch::new();
        let two = |more: &str| toy(&scratch, &format!("--devices cpu,cpu {more}"));
        two_ranks_match_one(&scratch, two, "TCP");
        #[cfg(target_os = "linux")]
        a_killed_rank_changes_no_byte(&scratch, two);
    }

    #[test]
    #[cfg(all(feature = "mpi", target_os = "linux"))]
    fn two_mpi_ranks_train_as_one_and_survive_a_kill() {
        let scratch = Scratch::new();
        let two = |more: &str| {
            let (one, mut mpirun) = (toy(&scratch, more), Command::new("mpirun"));
            mpirun.args(["-n", "2"]).arg(one.get_program()).args(one.get_args()).current_dir(scratch.path(""));
            mpirun.envs(one.get_envs().filter_map(|(name, value)| Some((name, value?))));
            mpirun
        };
        two_ranks_match_one(&scratch, two, "MPI");
        a_killed_rank_changes_no_byte(&scratch, two);
    }
}
