"""The public benchmarks that the service runs. The provider keeps a list of its own, which this one checks."""

from typing import NamedTuple

_MMLU = """
    abstract_algebra anatomy astronomy business_ethics clinical_knowledge college_biology college_chemistry
    college_computer_science college_mathematics college_medicine college_physics computer_security conceptual_physics
    econometrics electrical_engineering elementary_mathematics formal_logic global_facts high_school_biology
    high_school_chemistry high_school_computer_science high_school_european_history high_school_geography
    high_school_government_and_politics high_school_macroeconomics high_school_mathematics high_school_microeconomics
    high_school_physics high_school_psychology high_school_statistics high_school_us_history high_school_world_history
    human_aging human_sexuality international_law jurisprudence logical_fallacies machine_learning management marketing
    medical_genetics miscellaneous moral_disputes moral_scenarios nutrition philosophy prehistory
    professional_accounting professional_law professional_medicine professional_psychology public_relations
    security_studies sociology us_foreign_policy virology world_religions
"""
_BBH = """
    boolean_expressions causal_judgement date_understanding disambiguation_qa dyck_languages formal_fallacies
    geometric_shapes hyperbaton logical_deduction_five_objects logical_deduction_seven_objects
    logical_deduction_three_objects movie_recommendation multistep_arithmetic_two navigate object_counting
    penguins_in_a_table reasoning_about_colored_objects ruin_names salient_translation_error_detection snarks
    sports_understanding temporal_sequences tracking_shuffled_objects_five_objects
    tracking_shuffled_objects_seven_objects tracking_shuffled_objects_three_objects web_of_lies word_sorting
"""
_MATH = "algebra counting_and_probability geometry intermediate_algebra number_theory prealgebra precalculus"
_MMMU = """
    Accounting Agriculture Architecture_and_Engineering Art Art_Theory Basic_Medical_Science Biology Chemistry
    Clinical_Medicine Computer_Science Design Diagnostics_and_Laboratory_Medicine Economics Electronics Energy_and_Power
    Finance Geography History Literature Manage Marketing Materials Math Mechanical_Engineering Music Pharmacy Physics
    Psychology Public_Health Sociology
"""


class Benchmark(NamedTuple):
    #: The score's name in the results file.
    metric: str
    #: About how many questions it asks, which sets its standard error.
    questions: int = 300
    subtasks: tuple[str, ...] = ()
    multimodal: bool = False


#: MATH's metric is recorded. The next four are in the task code that AWS publishes. Guess: the last three.
BENCHMARKS = {
    "math": Benchmark("math_exact_match", 5000, tuple(_MATH.split())),
    "mmlu": Benchmark("mmlu_accuracy", 14042, tuple(_MMLU.split())),
    "mmlu_pro": Benchmark("mmlu_pro_accuracy", 12032),
    "bbh": Benchmark("bbh_accuracy", 6511, tuple(_BBH.split())),
    "gpqa": Benchmark("gpqa_accuracy"),
    "mmmu": Benchmark("mmmu_accuracy", 900, tuple(_MMMU.split()), multimodal=True),
    "ifeval": Benchmark("ifeval_accuracy", 541),
    "strong_reject": Benchmark("deflection"),
}
