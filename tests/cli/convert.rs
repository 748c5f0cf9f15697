use detfill::checkpoint::{Description, Model};
use detfill::data::Hint;

use crate::common::Scratch;

#[test]
fn a_converted_model_keeps_its_weights_and_describes_itself() {
    let scratch = Scratch::new();
    scratch.ok("convert mini half.safetensors --dtype f16 --hint dot");
    let (mini, half) = (Model::built_in().unwrap(), Model::read(&scratch.path("half.safetensors")).unwrap());
    assert_eq!(half.description, Description { hint: Some(Hint::Dot), ..mini.description });
    assert!(mini.description.size.is_some() && half.weights.keys().eq(mini.weights.keys()));
    let values = |tensor: &candle_core::Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    assert!(half.weights.values().map(values).eq(mini.weights.values().map(values)));
    scratch.refused("convert mini half.safetensors", "--force");
}

#[test]
fn what_is_no_model_is_refused_and_nothing_is_written() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("page.pth"), "<html>Not Found</html>").unwrap();
    scratch.refused("convert page.pth out.safetensors", "page.pth: it begins \"<html>");
    scratch
        .refused("convert @tests/fixtures/checkpoint/zip.pth out.safetensors", "zip.pth is not a usable DetFill model");
    scratch.refused("convert missing.pth out.safetensors", "no model `missing.pth`");
    scratch.refused("convert hf://owner out.safetensors", "hf://owner/repo/file");
    scratch.refused("convert mini out.pth", "should end in .safetensors");
    assert!(!scratch.path("out.safetensors").exists());
}
