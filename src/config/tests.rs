use super::*;
use crate::data::{Domain, Hint};

fn load(text: impl AsRef<[u8]>, changes: &[&str]) -> Result<Config> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("detfill.yaml"), text)?;
    Config::load(&folder.path().join("detfill.yaml"), &changes.iter().map(|&change| change.into()).collect::<Vec<_>>())
}

const UPSTREAM: &str = include_str!("../../tests/fixtures/config/upstream.yaml");

#[test]
fn upstreams_config_is_the_paper_recipe() {
    let upstream = load(UPSTREAM, &[]).unwrap();
    assert_eq!((upstream.training_root(), upstream.sampling_root()), (None, None));
    let ours = Config::load(Path::new("scribble_illust"), &[]).unwrap();
    for config in [&ours, &Config::default()] {
        assert_eq!((&config.training, &config.adam), (&upstream.training, &upstream.adam));
        assert_eq!((&config.schedule, &config.ema), (&upstream.schedule, &upstream.ema));
        assert_eq!((config.network.channels, &config.network.multipliers), (96, &vec![1, 4, 8]));
    }
    assert_eq!(ours.description, upstream.description);
}

#[test]
fn the_config_that_an_upstream_run_dumps_is_read() {
    let dumped = load(include_str!("../../tests/fixtures/config/dumped.yaml"), &[]).unwrap();
    assert_eq!(dumped, load(UPSTREAM, &[]).unwrap());
}

#[test]
fn built_in_configs_load_and_survive_being_written() {
    for name in Config::built_in_names() {
        let config = Config::load(Path::new(name), &[]).unwrap();
        assert_eq!(load(config.to_yaml().unwrap(), &[]).unwrap(), config, "{name}");
    }
    let Config { description, network, .. } = Config::load(Path::new("dot_real"), &[]).unwrap();
    assert_eq!((description.hint, description.domain, network.channels), (Some(Hint::Dot), Some(Domain::Real), 64));
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let clean = load(UPSTREAM, &[]).unwrap();
    let utf16: Vec<u8> = "\u{feff}".encode_utf16().chain(UPSTREAM.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let texts = [format!("\u{feff}{UPSTREAM}"), UPSTREAM.replace('\n', "\r\n"), UPSTREAM.replace("400000", "4e5")];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(load(bytes, &[]).unwrap(), clean);
    }
    assert_eq!(load(UPSTREAM.replace("256", "'256'").replace("1.e-4", "\"1e-4\""), &[]).unwrap(), clean);
    assert_eq!(load("training:\nmodel: {EMA: {}}", &[]).unwrap(), Config::default());
}

#[test]
fn changes_apply_in_order() {
    let unet = "model.BB.params.UNetParams={channel_mult: [1, 2], model_channels: 32}";
    let config =
        load(UPSTREAM, &["training.n_steps=5", "training.n_steps=1_000", unet, "data.dataset_config.scratch_root=a b"])
            .unwrap();
    assert_eq!((config.training.steps, config.network.channels, &config.network.multipliers), (1000, 32, &vec![1, 2]));
    assert_eq!(config.training_root(), Some(Path::new("a b")));
}

#[test]
fn faults_are_named_on_one_line() {
    let cases = [
        ("training: {n_epoch: 3}", "`training.n_epoch` is not a key; the nearest is `training.n_epochs`"),
        ("model: {lr: 0.1}", "the nearest is `model.BB.optimizer.lr`"),
        (
            "model: {BB: {params: {objective: noise}}}",
            "`model.BB.params.objective` is \"noise\", but detfill implements only \"grad\"",
        ),
        ("model: {model_type: LBBDM}", "model_type"),
        ("model: {BB: {params: {UNetParams: {attention_resolutions: [4]}}}}", "`attention_resolutions` has 4"),
        ("model: {BB: {params: {UNetParams: {channel_mult: [1, 0]}}}}", "must lie in 1..=64"),
        ("model: {EMA: {ema_decay: 1.5}}", "`model.EMA.ema_decay` is 1.5: it must lie in 0..1"),
        ("training: {n_steps: 2.5}", "`training.n_steps` is 2.5"),
        ("training: 3", "should be a section"),
        ("training.n_steps: 1\ntraining: {n_steps: 2}", "given twice"),
        ("data: {dataset_config: {hint_type: blob}}", "expected `scribble` or `dot`"),
        ("training:\n  n_steps: [1\n", "line"),
        ("# nothing\n", "it is empty"),
        ("just words", "not a YAML mapping"),
    ];
    for (text, expected) in cases {
        let error = format!("{:#}", load(text, &[]).unwrap_err());
        assert!(error.contains(expected) && error.contains("detfill.yaml") && !error.contains('\n'), "{error}");
    }
    assert!(format!("{:#}", load("{}", &["n_steps"]).unwrap_err()).contains("KEY=VALUE"));
    assert!(Config::load(Path::new("scribble"), &[]).unwrap_err().to_string().contains("scribble_illust"));
}
