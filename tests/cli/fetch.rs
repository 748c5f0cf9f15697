//! Downloads, from a server on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use detfill::data::{Domain, Hint, Item, Root, Source, Split, picture};
use detfill::fetch::{Danbooru, Fetcher, Release, Settings};
use detfill::files::{self, sha256};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::common::Scratch;

/// Answers each request with what `answer` makes of its head, in lower case, and its number.
struct Server {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn new(answer: impl Fn(&str, usize) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for (number, stream) in listener.incoming().map(Result::unwrap).enumerate() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
                let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
                requests.lock().unwrap().push(head.clone());
                let _ = (&stream).write_all(&answer(&head, number));
            }
        });
        server
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }

    /// A fetcher whose mirror and hub are this server.
    fn fetcher(&self, scratch: &Scratch) -> Fetcher {
        let mut settings = Settings::offline(scratch.path("cache"));
        (settings.offline, settings.pause) = (false, Duration::from_millis(5));
        (settings.mirror, settings.hub.endpoint) = (Some(self.url.clone()), self.url.clone());
        settings.hub.token = Some("secret".into());
        Fetcher::new(settings, |_| {})
    }

    /// Runs the binary with this server as every host; returns whether it succeeded, and all that it printed.
    fn run(&self, scratch: &Scratch, line: &str) -> (bool, String) {
        let mut command = scratch.command(line);
        command.envs(["DETFILL_MIRROR", "HF_ENDPOINT", "DANBOORU_URL"].map(|name| (name, &self.url)));
        let output = command.env("DETFILL_OFFLINE", "0").env("no_proxy", "127.0.0.1").output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }
}

/// `status` may be followed by header lines.
fn reply(status: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

fn ranged(head: &str, file: &[u8]) -> Vec<u8> {
    let start = head.split_once("range: bytes=").map(|(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
    match start {
        None => reply("200 OK", file),
        Some(start) if start >= file.len() => reply("416 Range Not Satisfiable", b""),
        Some(start) => {
            let range = format!("Content-Range: bytes {start}-{}/{}", file.len() - 1, file.len());
            reply(&format!("206 Partial Content\r\n{range}"), &file[start..])
        }
    }
}

fn content() -> Vec<u8> {
    (0..9000u32).map(|i| (i * i % 251) as u8).collect()
}

fn get(fetcher: &Fetcher) -> Result<Vec<u8>, String> {
    let path = fetcher.file("https://example.invalid/v1/a.bin", Some(&sha256(content())));
    path.map(|path| fs::read(path).unwrap()).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_transfer_that_is_cut_again_and_again_resumes_and_is_then_cached() {
    let scratch = Scratch::new();
    let server = Server::new(|head, _| ranged(head, &content()).into_iter().take(1100).collect());
    assert_eq!(get(&server.fetcher(&scratch)), Ok(content()));
    let requests = server.requests();
    assert!(requests.len() >= 9 && requests[1..].iter().all(|head| head.contains("range: bytes=")), "{requests:?}");
    assert!(requests[0].starts_with("get /a.bin") && !requests[0].contains("secret"));
    assert_eq!(get(&Fetcher::offline(scratch.path("cache"))), Ok(content()));
}

#[test]
fn whatever_an_earlier_run_left_the_file_comes_out_right() {
    for (left, honours_ranges, requests) in [
        (content()[..4000].to_vec(), true, 1),
        (content()[..4000].to_vec(), false, 1),
        (vec![7; 4000], true, 2),
        (vec![7; 9500], true, 2),
    ] {
        let scratch = Scratch::new();
        files::write(&scratch.path("cache/downloads/.a.bin.part"), left).unwrap();
        let server = Server::new(move |head, _| ranged(if honours_ranges { head } else { "" }, &content()));
        assert_eq!((get(&server.fetcher(&scratch)), server.requests().len()), (Ok(content()), requests));
    }
}

#[test]
fn two_fetchers_at_once_share_one_transfer() {
    let (scratch, server) = (Scratch::new(), Server::new(|head, _| ranged(head, &content())));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(get(&server.fetcher(&scratch)), Ok(content())));
        }
    });
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_wrong_hash_never_passes_whether_downloaded_or_placed_by_hand() {
    let (scratch, server) = (Scratch::new(), Server::new(|_, _| reply("200 OK", b"<html>sign in</html>")));
    let (fetcher, path) = (server.fetcher(&scratch), scratch.path("cache/downloads/a.bin"));
    assert!(get(&fetcher).unwrap_err().contains("not the published") && !path.exists());
    files::write(&path, content()).unwrap();
    assert_eq!(get(&fetcher), Ok(content()));
    files::write(&path, &content()[1..]).unwrap();
    assert!(get(&fetcher).unwrap_err().contains("a.bin has SHA-256"));
}

#[test]
fn refusals_are_retried_only_when_that_can_help() {
    for (status, requests, fault) in [
        ("404 Not Found", 1, "404 Not Found"),
        ("503 Service Unavailable", 5, "5 times in a row"),
        ("429 Too Many Requests\r\nRetry-After: 7200", 1, "a wait of 7200 s"),
        ("429 Too Many Requests\r\nRetry-After: Fri, 31 Dec 9999 23:59:59 GMT", 1, "try again then"),
    ] {
        let server = Server::new(move |_, _| reply(status, b""));
        let error = get(&server.fetcher(&Scratch::new())).unwrap_err();
        assert!(error.contains(fault) && error.contains("a.bin") && server.requests().len() == requests, "{error}");
    }
}

#[test]
fn retry_after_is_waited_out() {
    let server = Server::new(|head, number| match number {
        0 => reply("429 Too Many Requests\r\nRetry-After: 1", b""),
        _ => ranged(head, &content()),
    });
    let start = Instant::now();
    assert_eq!(get(&server.fetcher(&Scratch::new())), Ok(content()));
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn hub_files_land_in_the_hubs_layout_and_only_the_hub_sees_the_token() {
    let (scratch, commit) = (Scratch::new(), "ab".repeat(20));
    let storage = Server::new(|head, _| ranged(head, &content()));
    let elsewhere = storage.url.replace("127.0.0.1", "localhost");
    let facts =
        format!("Location: {elsewhere}/blob\r\nX-Repo-Commit: {commit}\r\nX-Linked-Etag: \"{}\"", sha256(content()));
    let hub = Server::new(move |_, _| reply(&format!("302 Found\r\n{facts}"), b""));
    let path = hub.fetcher(&scratch).hub_file("me/model", "sub/m 1.safetensors").unwrap();
    assert_eq!(path, scratch.path(&format!("cache/hub/models--me--model/snapshots/{commit}/sub/m 1.safetensors")));
    assert_eq!(fs::read(&path).unwrap(), content());
    assert!(hub.requests()[0].starts_with("head /me/model/resolve/main/sub/m%201.safetensors"));
    assert!(
        hub.requests().iter().all(|head| head.contains("bearer secret")) && !storage.requests()[0].contains("secret")
    );
    let offline = Fetcher::offline(scratch.path("cache"));
    assert_eq!(offline.hub_file("me/model", "sub/m 1.safetensors").unwrap(), path);
    assert!(offline.hub_file("me/model", "../../x").unwrap_err().to_string().contains("not a file of the hub"));
}

/// Installs an archive of `members` as if it were the release `name`.
fn install(scratch: &Scratch, name: &str, members: &[(String, Vec<u8>)]) -> anyhow::Result<usize> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    let bytes = archive.into_inner().unwrap().finish().unwrap();
    let release = Release { sha256: sha256(&bytes), ..Release::archives().find(|r| r.name == name).unwrap().clone() };
    Server::new(move |head, _| ranged(head, &bytes)).fetcher(scratch).install(&release, &scratch.path("root"))
}

fn png(colour: [u8; 4]) -> Vec<u8> {
    picture::encode_png(&image::RgbaImage::from_pixel(30, 20, colour.into())).unwrap()
}

/// Post 1 is there, 2 is restricted, 3 is deleted and 4 is a film. Post 1 is busy at first.
fn danbooru() -> (Server, Server) {
    let cdn = Server::new(|head, _| {
        reply("200 OK", &if head.starts_with("get /1") { png([200, 10, 30, 0]) } else { content() })
    });
    let files = cdn.url.clone();
    let api = Server::new(move |head, number| match &head["get /posts/".len()..][..1] {
        _ if number == 0 => reply("429 Too Many Requests\r\nRetry-After: 0", b""),
        "2" => reply("200 OK", br#"{"id": 2}"#),
        "3" => reply("404 Not Found", b"{}"),
        id => reply("200 OK", format!(r#"{{"file_url": "{files}/{id}"}}"#).as_bytes()),
    });
    (api, cdn)
}

#[test]
fn archives_and_originals_make_a_root_and_never_overwrite() {
    let (scratch, black) = (Scratch::new(), png([0, 0, 0, 255]));
    let member = |name: &str| (name.to_owned(), black.clone());
    let hints = [
        member("maps/region64/1.image_region64.png"),
        member("maps/region64/._1.image_region64.png"),
        member("maps/hint_from_regions_64_rev/0001/1.image_scribble_col64.png"),
        member("maps/hint_from_regions_64_rev/0001/1.image_scribble_mask64.png"),
        ("maps/test_image_ids.txt".into(), b"1\n2\n3\n4\n".to_vec()),
    ];
    assert_eq!(install(&scratch, "hints", &hints).unwrap(), 4);
    assert_eq!(install(&scratch, "xdog", &[member("any/where/1.png"), member("README")]).unwrap(), 1);
    assert_eq!(install(&scratch, "examples", &[member("examples_data/sketch/pysimp/1.png")]).unwrap(), 1);
    let others = [member("9.image_region64.png"), ("1.image_region64.png".into(), png([9; 4]))];
    assert!(install(&scratch, "hints-slic", &others).unwrap_err().to_string().contains("fetch into a new folder"));
    assert!(!scratch.path("root/hint_from_regions_256/9.image_region64.png").exists());

    let (api, cdn) = danbooru();
    let server = Danbooru { url: api.url.clone(), account: Some(("me".into(), "key".into())) };
    let items = Item::parse_list("1\n2\n3\n4").unwrap();
    let missing = api.fetcher(&scratch).originals(&server, &items, &scratch.path("root")).unwrap();
    assert_eq!(missing.iter().map(|item| item.id()).collect::<Vec<_>>(), ["2", "3", "4"]);
    assert!(api.requests().iter().all(|head| head.contains("basic bwu6a2v5") && head.contains("user-agent: detfill/")));
    assert!(cdn.requests().len() == 2 && cdn.requests().iter().all(|head| !head.contains("authorization")));

    let root = Root::open(&scratch.path("root"), Domain::Illust, None).unwrap();
    assert_eq!(root.items(Split::Test).unwrap(), items[..1]);
    root.check(&items[..1], &[Source::Xdog, Source::Pysimp], Hint::Scribble).unwrap();
    let truth = picture::read_rgb(&root.colour_path(&items[0])).unwrap();
    assert_eq!((truth.dimensions(), truth[(5, 5)].0), ((512, 512), [200, 10, 30]));
}

#[test]
fn the_command_counts_deleted_posts_and_asks_for_no_picture_twice() {
    let (scratch, (api, cdn)) = (Scratch::new(), danbooru());
    files::write(&scratch.path("ids.txt"), "4\n3\n1\n").unwrap();
    let (ok, printed) = api.run(&scratch, "fetch originals --data root --ids ids.txt --limit 2");
    assert!(ok && printed.contains("1 of 2 pictures") && printed.contains("post 3 is deleted"), "{printed}");
    assert!(api.run(&scratch, "fetch originals --data other --ids ids.txt --limit 1").0);
    assert!(scratch.path("other/segmentations/originals/1.image.png").exists() && cdn.requests().len() == 1);
}

#[test]
fn dreamsim_is_unpacked_from_the_mirror_beside_a_backbone_of_ones_own() {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let lora = ["ensemble_lora/adapter_config.json", "ensemble_lora/adapter_model.safetensors"];
    for name in ["open_clip_vitb16_pretrain.pth.tar", "clip_vitb16_pretrain.pth.tar"].into_iter().chain(lora) {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(name.as_bytes()).unwrap();
    }
    let (scratch, bytes) = (Scratch::new(), archive.finish().unwrap().into_inner());
    let server = Server::new(move |head, _| ranged(head, &bytes));
    files::write(&scratch.path("own/vit_base_patch16_224.dino.safetensors"), "").unwrap();
    let mut settings = Settings::offline(scratch.path("cache"));
    (settings.offline, settings.mirror) = (false, Some(server.url.clone()));
    (settings.own_weights, settings.hub.offline) = (Some(scratch.path("own")), true);
    let paths =
        detfill::eval::weights::of_metric(detfill::eval::Metric::Dreamsim, &Fetcher::new(settings, |_| {})).unwrap();
    assert!(paths.len() == 5 && paths[0].starts_with(scratch.path("own")) && server.requests().len() == 1);
    assert!(paths[1..].iter().all(|path| path.ends_with(fs::read_to_string(path).unwrap())));
}

#[test]
fn failures_say_which_file_to_put_where() {
    let (scratch, server) = (Scratch::new(), Server::new(|_, _| reply("404 Not Found", b"")));
    for (name, place) in [
        ("dot", "cache/downloads/detfill_dot_illust_200ep.pth"),
        ("lpips", "cache/downloads/alexnet-owt-7be5be79.pth"),
        ("dino", "hub/hub/models--facebook--dinov2-base/snapshots/f9e44c8"),
    ] {
        let (ok, printed) = server.run(&scratch, &format!("fetch {name}"));
        assert!(!ok && printed.contains(&format!("save it as {}", scratch.path(place).display())), "{printed}");
    }
    assert!(scratch.ok("fetch").contains("scribble-imagenet"));
    scratch.refused("fetch hints", "--data ROOT");
    scratch.refused("fetch mse scribbel", "`scribbel`");
}
