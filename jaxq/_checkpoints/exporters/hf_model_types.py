"""Model types of transformers 5.27, as `benchmarks/survey_transformers.py` prints them."""

# Their Linear layers have other names in a checkpoint than in the model.
_RENAMED = """
audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2 cosmos3_edge
cosmos3_omni d_fine deepseek_v4 deit depth_pro dinov2 dinov2_with_registers dory dots3_note ergo
ernie4_5_vl_moe exaone glm5_next glm5_next_text gradium_phonon_tts grounding-dino gte hrm_text
hy_v3 hy_v4 hy_v4_vl hy_v4_vl_text ijepa inkling2 inkling2_loop inkling2_loop_text inkling2_text
inkling_mm_model jina_embeddings_v3 kimi_k25 kimi_linear laguna lara_mini lfm3 lfm3_vl
lfm3_vl_vision liquid_codec llava_onevision1_5 llava_onevision1_5_vision lw_detr mask2former
maskformer minicpm5_moe minimax_m3_vl mistral_large4 mistral_large4_text mm-grounding-dino
molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm nomic_bert oneformer ovis2_5 param2moe
phimoe pixio pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr radio rf_detr rt_detr rt_detr_v2
sam3_tracker_video sapiens2 sarvam_moe segformer step3p7 swin timesfm2_5 tipsv2
tipsv2_text_model tipsv2_vision_model unlimited_ocr vision-text-dual-encoder vit vit_mae vit_msn
vivit
"""
# They make several layers of one weight as they load.
_SPLIT = """
depth_pro dinov2 dinov2_with_registers ernie4_5_vl_moe gradium_phonon_tts hrm_text
inkling_mm_model molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm qianfan_ocr rf_detr
sapiens2 step3p7 tipsv2 tipsv2_text_model tipsv2_vision_model unlimited_ocr
"""
# Their initializers read the `weight` that a packed layer lacks.
_NEED_FLOAT_WEIGHTS = """
align altclip apertus1p5 blt bridgetower chinese_clip chinese_clip_vision_model clap clipseg
clvp cohere2_vision cvt d_fine data2vec-audio deepseek_vl deepseek_vl_hybrid deimv2 depth_pro
dinov2 dinov2_with_registers dinov3_vit falcon falcon_mamba fastspeech2_conformer
fastspeech2_conformer_with_hifigan gemma3 gpt_bigcode grounding-dino groupvit hiera ijepa
kosmos-2 lfm2_vl llava_onevision longcat_flash longt5 lw_detr mamba mamba2 mask2former mgp-str
mlcd mlcd_vision_model mm-grounding-dino modernbert modernbert-decoder modernvbert mt5 nanochat
neomme neucodec oneformer owlv2 owlvit paligemma pe_audio phi4_multimodal pi0 pi05
pp_doclayout_v3 pp_doclayout_v4 pvt pvt_v2 radio recurrent_gemma rf_detr rt_detr rt_detr_v2 rwkv
sam3_lite_text sam3_lite_text_text_model sapiens2 seamless_m4t seamless_m4t_v2 seggpt siglip
siglip2 siglip2_vision_model siglip_vision_model swiftformer swin2sr switch_transformers t5
t5gemma2 timesformer tipsv2 tipsv2_vision_model udop ultravbert umt5 unispeech unispeech-sat
videoprism videoprism_vision_model vitdet vjepa2 wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm
xclip xcodec xcodec2 xlstm
"""
RENAMED, SPLIT, NEED_FLOAT_WEIGHTS = (
    frozenset(kinds.split()) for kinds in (_RENAMED, _SPLIT, _NEED_FLOAT_WEIGHTS)
)
